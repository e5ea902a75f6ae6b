"""The `Layer` class, and the machinery that it hands its work to."""
