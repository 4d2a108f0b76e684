"""The central server: it stores reports, derives node states, and answers admission queries."""
