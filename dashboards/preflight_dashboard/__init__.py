"""The web dashboard. Its pages show the server's answers, and pass operators' forms to it."""
