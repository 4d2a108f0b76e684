"""Results that people bring: folders of logs, reports and CSV."""
