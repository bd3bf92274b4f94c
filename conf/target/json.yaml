name: json
