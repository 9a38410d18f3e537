"""One archive for a bug report: a draft, and the files that go with it."""
