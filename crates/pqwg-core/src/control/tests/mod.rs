mod bytes;
mod model;
mod vectors;
