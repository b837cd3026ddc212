"""What belongs to the process: its log, exit, interrupts, random state and timeline."""
