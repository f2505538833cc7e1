"""`make gpu-report`: all that a borrowed GPU can tell, in calls of a few minutes each."""
