//! A web page that shows what hotfold does to a program.
