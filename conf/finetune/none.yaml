# Every token of plain text is trained.
name: none
