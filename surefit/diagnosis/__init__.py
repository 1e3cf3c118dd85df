"""What only diagnose.py needs: its report, the rehearsal, the self-test and the post-mortem."""
