"""The one loop, and a search on real fits that is built around it."""
