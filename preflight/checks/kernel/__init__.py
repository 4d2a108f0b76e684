"""Reading a kernel log: its records, the rules that grade them, and the events they give."""
