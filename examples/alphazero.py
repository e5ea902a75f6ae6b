"""AlphaZero's method (Silver and others, 2017) learns tic-tac-toe from the rules alone.

A network guides a tree search, the search plays against itself, and the network learns to predict the search's
moves and the games' results. This goes on until no opponent can win, whatever it plays.

A board is nine numbers: 1 for the stones of the player who is to move, -1 for the other's, and 0.
"""

import functools

import numpy as np

from kerasish import Input, Model, layers, optimizers, utils

EMPTY = (0,) * 9
GRID = np.arange(9).reshape(3, 3)
LINES = [*GRID.tolist(), *GRID.T.tolist(), [0, 4, 8], [2, 4, 6]]
SYMMETRIES = [np.rot90(grid, turns).ravel() for grid in (GRID, GRID.T) for turns in range(4)]


def moves(board):
    return [cell for cell in range(9) if not board[cell]]


def play(board, move):
    """Return the board after a move, as the other player sees it."""
    return tuple(-1 if cell == move else -stone for cell, stone in enumerate(board))


@functools.cache
def result(board):
    """Return -1 if the player to move has lost, 0 for a draw, and None while the game goes on."""
    if any(board[a] == board[b] == board[c] == -1 for a, b, c in LINES):
        return -1
    return None if 0 in board else 0


def build(width):
    board = Input((9,))
    x = layers.Dense(width, activation="relu")(layers.Dense(width, activation="relu")(board))
    policy = layers.Dense(9, activation="softmax", name="policy")(x)
    value = layers.Dense(1, activation="tanh", name="value")(x)
    model = Model(board, [policy, value])
    model.compile(optimizers.Adam(0.003), {"policy": "categorical_crossentropy", "value": "mse"})
    return model


class Player:
    """Plays by the network's present weights, and remembers what it said of each board."""

    def __init__(self, model, simulations):
        self.model, self.simulations = model, simulations
        self.judge = functools.cache(self._judge)

    def _judge(self, board):
        policy, value = self.model.predict_on_batch(np.array([board], "float32"))
        priors = (policy[0] + 1e-8) * np.equal(board, 0)
        return priors / priors.sum(), value.item()

    def search(self, root, explore=False):
        """Return the share of the simulations that went through each move."""
        tree = {}

        def simulate(board):
            """Go down to a new board or the game's end, and return the value for the player to move."""
            if result(board) is not None:
                return result(board)
            if board not in tree:
                priors, value = self.judge(board)
                if explore and board == root:
                    priors = 0.75 * priors + 0.25 * np.random.dirichlet(np.ones(9))
                tree[board] = priors.tolist(), [0] * 9, [0.0] * 9
                return value
            priors, visits, totals = tree[board]
            bonus = 1.5 * (1 + sum(visits)) ** 0.5
            move = max(moves(board), key=lambda m: (totals[m] + bonus * priors[m]) / (1 + visits[m]))
            value = -simulate(play(board, move))
            visits[move] += 1
            totals[move] += value
            return value

        for _ in range(1 + self.simulations):
            simulate(root)
        return np.divide(tree[root][1], self.simulations)

    def self_play(self):
        """Return a `(board, policy, value)` for each move of one game."""
        # Good players never meet the boards that a bad one leads to, so games open with random moves.
        board, record = EMPTY, []
        for _ in range(np.random.randint(7)):
            if result(board) is None:
                board = play(board, np.random.choice(moves(board)))
        while result(board) is None:
            policy = self.search(board, explore=True)
            record.append((board, policy))
            board = play(board, np.random.choice(9, p=policy))
        return [(*turn, result(board) * (-1) ** age) for age, turn in enumerate(reversed(record), 1)]


def count_losses(policy):
    """Play a policy's best move against every possible opponent, on both sides. Return losses and games."""

    @functools.cache
    def count(board, is_our_turn):
        if result(board) is not None:
            return np.array([is_our_turn and result(board) == -1, 1])
        choices = [policy(board).argmax()] if is_our_turn else moves(board)
        return sum(count(play(board, move), not is_our_turn) for move in choices)

    return tuple((count(EMPTY, True) + count(EMPTY, False)).tolist())


def main(rounds=40, games=100, simulations=50, width=128):
    utils.set_random_seed(0)
    model, memory, history = build(width), [], []
    for number in range(rounds + 1):
        player = Player(model, simulations)
        searching = count_losses(player.search)
        alone = count_losses(lambda board, player=player: player.judge(board)[0])
        history.append((searching[0], alone[0]))
        print(
            f"After {number * games:4} games: loses {searching[0]} of {searching[1]} lines with search, "
            f"and {alone[0]} of {alone[1]} by the network alone"
        )
        if history[-1] == (0, 0):
            print("No opponent can beat it.")
        if history[-1] == (0, 0) or number == rounds:
            return history
        memory = memory[-2000:] + [turn for _ in range(games) for turn in player.self_play()]
        boards, policies, values = (np.array(part, "float32") for part in zip(*memory, strict=True))
        boards, policies = (part[:, SYMMETRIES].reshape(-1, 9) for part in (boards, policies))
        model.fit(boards, {"policy": policies, "value": values.repeat(8)}, batch_size=64, epochs=3, verbose=0)


if __name__ == "__main__":
    main()
