def test_a_reservoir_continues_mackey_glass(run):
    one_step, running_freely = run("echo_state", units=200, steps=2000, horizon=90)
    assert one_step < 0.002 and running_freely < 0.02


def test_gaussians_separate_the_spirals(run):
    assert run("radial_basis", rows=500, resolution=20) > 0.95


def test_a_deep_belief_network_is_fine_tuned(run):
    accuracies = run("deep_belief", units=(48, 32), rows=1000, epochs=5, labelled=500, gibbs_steps=2)
    assert min(accuracies.values()) > 0.2


def test_the_neocognitron_beats_pixel_matching_on_shifted_images(run):
    accuracies = run("neocognitron", rows=96, test_rows=100, planes=(8, 24), shifts=(2,))
    assert accuracies["Neocognitron"] > accuracies["Nearest neighbour"]


def test_spikes_classify_clothes(run):
    assert run("spiking", units=48, steps=6, epochs=3) > 0.5


def test_retraining_makes_up_for_dead_weights(run):
    curves = run("fault_tolerance", units=32, epochs=2, shares=(0.7,), trials=1)
    assert curves["Failed and repaired"][0] > curves["Failed at random"][0]
    assert curves["Pruned and retrained"][0] > curves["Pruned"][0]
