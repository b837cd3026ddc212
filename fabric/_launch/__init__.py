"""Who this process is in its job, and starting, watching and ending the others. Imports no torch at load.

detect      reads this process's rank from a launcher's variables, and opens the store at which ranks meet
start       starts ranks: `from_script.py` for `launch()`, and `from_function.py` for `launch(function)`
supervise   watches them, passes signals on, and reports the first failure
restart     is `fabric run`: start with `loop.py`
"""
