"""The contract of the collectives, written once, over small transports."""
