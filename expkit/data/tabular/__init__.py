"""The one reader of tables, for data, labels and prediction inputs, and `dataset.table`.

`formats` opens a file as a `Sheet` of text, and `header` finds the table in it. `columns` infers what each column holds
and reads it, with `numbers`, `dates` and `categories`.
"""
