// Package layout holds the tests that keep the tree in shape: which folder may
// import which, how many methods a type may have, that the manual's links lead
// somewhere, and that it lists the edge's errors. It has no code of its own.
package layout
