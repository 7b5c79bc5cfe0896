"""`report.html`: one offline page. Each section has a module and a Jinja2 template."""
