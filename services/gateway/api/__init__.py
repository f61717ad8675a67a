"""The HTTP front door: OpenAI's API, and the routes for operators."""
