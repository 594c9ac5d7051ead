# One machine: snakemake --profile workflow/profiles/local --cores all TARGET
# For a long run that is left alone. Each heavy job takes a free GPU if there are any.
keep-going: true
retries: 1
