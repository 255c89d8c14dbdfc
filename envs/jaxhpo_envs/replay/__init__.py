"""Recorded fits, and the arrays that `ReplayEnv` replays."""
