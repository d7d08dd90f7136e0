"""Reading data: files, tables in any layout, examples, rubrics and wrappers."""
