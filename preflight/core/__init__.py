"""What every part shares: findings, the plugin decorators, text and redaction."""
