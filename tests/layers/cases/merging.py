from tests.layers.contract import Case

CASES = [
    Case(lambda L: L.Add(), [(4, 3, 5), (4, 5), (4, 3, 1)]),
    Case(lambda L: L.Subtract(), [(4, 5), (4, 5)]),
    Case(lambda L: L.Multiply(), [(4, 3, 5), (4, 1, 5)]),
    Case(lambda L: L.Average(), [(4, 5), (4, 5), (4, 5)]),
    Case(lambda L: L.Maximum(), [(4, 5), (4, 5), (4, 5)]),
    Case(lambda L: L.Minimum(), [(4, 5), (4, 5)]),
    Case(lambda L: L.Concatenate(axis=1), [(4, 2, 5), (4, 3, 5)]),
    Case(lambda L: L.Dot([2, 1], normalize=True), [(4, 2, 5), (4, 5, 3)]),
]
