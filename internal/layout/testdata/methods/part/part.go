// Package part has a type for another package to embed.
package part

type Far struct{}

func (Far) ByValue()    {}
func (*Far) ByPointer() {}
