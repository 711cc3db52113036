"""The Prefect server that starts on demand, and the web pages."""
