"""From a row of a file to token ids with labels: forms, templates, thinking and cutting."""
