"""The names, arguments and metric keys of five earlier callback sets, mapped onto ours."""
