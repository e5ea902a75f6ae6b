def test_sigmoids_fail_where_relu_and_residual_stacks_learn(run):
    results = run("vanishing_gradients", depth=7, width=32, epochs=3, rows=1600)
    verdict, accuracy = results.pop("sigmoid")
    assert verdict == "vanishing" and accuracy < 0.2
    assert all(verdict == "healthy" and accuracy > 0.4 for verdict, accuracy in results.values()), results


def test_only_pure_newton_ends_on_the_saddle(run):
    ends = run("descent_paths", steps=15, resolution=30)
    on_saddle = [name for name, end in ends.items() if abs(end[0] + 0.134797) < 1e-3]
    assert on_saddle == ["Pure Newton, to the saddle"]
