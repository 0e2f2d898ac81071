package strictjson

import (
	"math/big"
	"regexp"
)

// stringOrNumber matches strings too, so that the digits within one are passed over.
var stringOrNumber = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|-?\d[-+.\deE]*`)

// smallFloat matches a number that is cheap to work out exactly. No int64 needs more digits.
var smallFloat = regexp.MustCompile(`^-?(0|[1-9]\d{0,19})(\.\d{1,32})?([eE][-+]?0{0,2}\d{1,2})?$`)

// WholeNumbers respells numbers such as 300.0 and 3e2 as 300. Many languages write a float
// that is whole in those ways, and Go reads neither into an integer. Nothing is ever rounded.
func WholeNumbers(text []byte) []byte {
	return stringOrNumber.ReplaceAllFunc(text, func(token []byte) []byte {
		if !smallFloat.Match(token) {
			return token
		}
		n, _ := new(big.Rat).SetString(string(token)) // it reads all that smallFloat matches
		if !n.IsInt() || !n.Num().IsInt64() {
			return token
		}
		return n.Num().Append(nil, 10)
	})
}
