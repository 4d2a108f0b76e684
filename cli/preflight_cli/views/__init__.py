"""The terminal output that several commands share. Text from nodes is never read as markup."""
