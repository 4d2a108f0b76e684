"""The server's background tasks. `app` lists them and runs them."""
