"""What the server tells those who watch it: metrics, traces and a log line for each job."""
