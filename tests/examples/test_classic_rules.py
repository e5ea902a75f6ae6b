def test_single_neurons(run):
    accuracy, distance, cosine = run("single_neurons", rows=200).values()
    assert accuracy == 1 and distance < 0.2 and cosine > 0.98


def test_associative_memory(run):
    hebb, discrete, continuous = run("associative_memory", count=5).values()
    assert hebb < 0.95 and discrete == continuous == 1


def test_self_organising_map(run):
    quality = run("self_organising_map", side=6, rows=500, epochs=2)
    assert quality["quantization_error"] < 6 and quality["topographic_error"] < 0.5


def test_adaptive_resonance(run):
    few, many = run("adaptive_resonance", rows=100, vigilances=(0.7, 0.95))
    assert 2 * few < many
