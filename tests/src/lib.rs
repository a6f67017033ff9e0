//! Tests of pqwgd between network namespaces, and the test bed that they share.
