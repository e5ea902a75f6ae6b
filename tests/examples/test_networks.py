"""The examples of common and landmark networks learn, at a size that takes a second or two."""

import functools

import numpy as np
import pytest
from PIL import Image

from examples import alphazero, autoencoder, convnet, deepface, forecaster, gan, plain_against_residual, vae
from kerasish.datasets import fashion_mnist


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sample(rows=None, test_rows=None):
    (x, y), (x_test, y_test) = fashion_mnist.load_sample()
    return lambda: ((x[:rows], y[:rows]), (x_test[:test_rows], y_test[:test_rows]))


def assert_has_picture(name):
    with Image.open(f"{name}.png") as picture:
        assert np.asarray(picture.convert("L")).std() > 10


def test_convnet():
    assert convnet.main(sample(2000, 300), epochs=2) > 0.65


def test_forecaster_beats_the_naive_forecast_on_sunspots():
    error, naive_error = forecaster.main(epochs=20)
    assert naive_error == pytest.approx(25.4, abs=0.05) and error < 0.85 * naive_error
    assert_has_picture("forecaster")


def test_forecaster_cannot_foresee_a_random_walk(tmp_path):
    """It could if a target leaked into its window."""
    walk = np.random.normal(size=300).cumsum()
    (tmp_path / "walk.csv").write_text("$x^$,day\n" + "".join(f"{value},Monday\n" for value in walk))
    error, naive_error = forecaster.main("walk.csv", "$x^$", window=5, epochs=20)
    assert naive_error == pytest.approx(np.abs(np.diff(walk))[-60:].mean(), rel=1e-4)
    assert error > 0.9 * naive_error


@pytest.mark.parametrize(
    "text, column, message",
    [
        ("a,b\n1,2\n", "c", r"no column 'c'. It has \['a', 'b'\]"),
        ("a,b\n1,2\n3\n", None, "a number in every row"),
        ("a,b\n1,nan\n", None, "a number in every row"),
        ("a,b\n1,2\n", None, "needs 100 values, but bad.csv has 1"),
        ("", None, "needs 100 values, but bad.csv has 0"),
    ],
)
def test_forecaster_says_what_is_wrong_with_a_file(tmp_path, text, column, message):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(SystemExit, match=message):
        forecaster.main("bad.csv", column)


def test_autoencoder_beats_pca():
    error, pca_error = autoencoder.main(sample(), code_size=2, epochs=5, batch_size=64)
    assert error < pca_error
    assert_has_picture("autoencoder")


def test_vae_uses_its_latent_space():
    loss, divergence = vae.main(sample(), epochs=3)
    # The mean image alone costs about 385 nats.
    assert loss < 340 and 2 < divergence < 20
    assert_has_picture("vae")


def test_gan_nears_the_real_images():
    before, after = gan.main(sample(), steps=800, batch_size=32, width=64)
    assert after < 0.6 * before
    assert_has_picture("gan")


def test_each_part_of_the_gan_trains_in_its_own_call():
    generator, discriminator, stacked = gan.build(8)

    def changed_by(model, x):
        before = [part.get_weights()[0] for part in (generator, discriminator)]
        model.train_on_batch(x, np.ones(4))
        after = [part.get_weights()[0] for part in (generator, discriminator)]
        return [not np.array_equal(*pair) for pair in zip(before, after, strict=True)]

    for _ in range(2):
        assert changed_by(discriminator, np.random.normal(size=(4, 784))) == [False, True]
        assert changed_by(stacked, gan.noise(4)) == [True, False]


def test_a_deep_network_learns_better_with_shortcuts():
    results = plain_against_residual.main(
        sample(test_rows=32), depths=[26], rows=480, epochs=2, batch_size=32
    )
    assert results["residual", 26] > results["plain", 26] + 0.1
    assert_has_picture("plain_against_residual")


def test_deepface_says_that_it_ran_on_clothes(capsys):
    assert deepface.main(epochs=2, pairs=1600, load=sample(1600)) > 0.7
    assert "says nothing about faces" in capsys.readouterr().out


def write_identities(folder, count, images):
    """Each identity is a coarse pattern, and its images are noisy copies."""
    for identity in range(count):
        (folder / str(identity)).mkdir(parents=True)
        pattern = np.kron(np.random.randint(200, size=(4, 4)), np.ones((8, 8)))
        for number in range(images):
            image = (pattern + np.random.randint(56, size=pattern.shape)).astype("uint8")
            Image.fromarray(image).save(folder / str(identity) / f"{number}.png")


def test_deepface_tests_on_identities_that_it_has_not_seen(tmp_path, capsys):
    write_identities(tmp_path / "people", 20, 8)
    (_, y), (_, y_test) = deepface.read_folder("people", 27)
    assert (len(y), len(y_test)) == (128, 32) and not set(y) & set(y_test)
    assert deepface.main("people", size=27, pairs=1600) > 0.9
    assert "4 identities that were not trained on" in capsys.readouterr().out


def test_deepface_needs_enough_identities(tmp_path):
    write_identities(tmp_path / "people", 3, 2)
    with pytest.raises(SystemExit, match="needs 4 sub-folders"):
        deepface.main("people")


def test_pairs_are_labelled_rightly():
    y = np.array([0, 0, 0, 1, 3, 3, 4, 4])
    (first, second), same = deepface.make_pairs(np.arange(8), y, 100)
    assert (same == (y[first] == y[second])).all() and same.mean() == 0.5 and (first != second).all()


@functools.cache
def minimax(board):
    if alphazero.result(board) is not None:
        return alphazero.result(board)
    return max(-minimax(alphazero.play(board, move)) for move in alphazero.moves(board))


def test_the_rules_and_the_judge_of_tic_tac_toe():
    assert minimax(alphazero.EMPTY) == 0 and minimax.cache_info().currsize == 5478

    def perfect(board):
        return np.array([-2 if board[m] else -minimax(alphazero.play(board, m)) for m in range(9)])

    assert alphazero.count_losses(perfect)[0] == 0
    assert alphazero.count_losses(lambda board: np.equal(board, 0))[0] > 0


def test_alphazero_ends_unbeaten():
    history = alphazero.main()
    assert min(history[0]) > 50 and history[-1] == (0, 0)
