"""The server's background tasks. `runner` lists them and runs them."""
