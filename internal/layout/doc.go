// Package layout holds the tests that keep the tree in shape: which folder may
// import which, and that the manual's links lead somewhere. It has no code of its own.
package layout
