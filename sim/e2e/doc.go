// Package e2e holds the tests that drive real sandmesh processes as an operator
// would. It has no code of its own.
package e2e
