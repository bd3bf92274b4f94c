filters:
  repeated_calls: true
  error_results: true
  ungrounded_numbers: true
