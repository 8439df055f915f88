"""From scores and holdings to target weights and orders."""
