"""``Report``, and its text, JSON, JUnit, HTML and widget forms."""
