"""Code that the loop calls as it goes: a user's callbacks, and our own trackers."""
