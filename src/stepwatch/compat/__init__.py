"""The class names, arguments and metric keys of five earlier callback libraries, on stepwatch."""
