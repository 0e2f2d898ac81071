package sqlite

import (
	"strings"
	"unicode/utf8"
	"unsafe"

	"modernc.org/libc"
	lib "modernc.org/sqlite/lib"
)

// Nothing can interrupt a function once it is called, and SQLite's instr, replace and trims
// take the product of their arguments' lengths: minutes, for two values of the largest size.
// These give the same answers in linear time.
func (c *Conn) replaceSlowFunctions() error {
	for _, f := range []struct {
		name string
		args int32
		call func(tls *libc.TLS, context uintptr, count int32, values uintptr)
	}{{"instr", 2, sqlInstr}, {"replace", 3, sqlReplace}, {"trim", 2, sqlTrim}, {"ltrim", 2, sqlLTrim}, {"rtrim", 2, sqlRTrim}} {
		name := c.cString(f.name)
		rc := lib.Xsqlite3_create_function(c.tls, c.db, name, f.args, lib.SQLITE_UTF8|lib.SQLITE_DETERMINISTIC|lib.SQLITE_INNOCUOUS, 0, callback(f.call), 0, 0)
		libc.Xfree(c.tls, name)
		if err := c.check(rc); err != nil {
			return err
		}
	}
	return nil
}

// A call is one use of a function. Its result is NULL unless it is set.
type call struct {
	tls             *libc.TLS
	context, values uintptr
}

func (c call) value(i uintptr) uintptr { return pointerAt(c.values + i*unsafe.Sizeof(uintptr(0))) }

func (c call) is(i uintptr, datatype int32) bool {
	return lib.Xsqlite3_value_type(c.tls, c.value(i)) == datatype
}

// text copies an argument, and reports whether it is other than NULL.
func (c call) text(i uintptr) (string, bool) {
	p := lib.Xsqlite3_value_text(c.tls, c.value(i))
	if p == 0 {
		return "", false
	}
	return string(libc.GoBytes(p, int(lib.Xsqlite3_value_bytes(c.tls, c.value(i))))), true
}

func (c call) returnText(s string) {
	p := lib.Xsqlite3_malloc(c.tls, int32(len(s)+1))
	if p == 0 {
		lib.Xsqlite3_result_error_nomem(c.tls, c.context)
		return
	}
	copy(libc.GoBytes(p, len(s)), s)
	lib.Xsqlite3_result_text(c.tls, c.context, p, int32(len(s)), callback(lib.Xsqlite3_free))
}

func sqlInstr(tls *libc.TLS, context uintptr, _ int32, values uintptr) {
	c := call{tls, context, values}
	inBytes := c.is(0, lib.SQLITE_BLOB) && c.is(1, lib.SQLITE_BLOB)
	haystack, ok0 := c.text(0)
	needle, ok1 := c.text(1)
	if !ok0 || !ok1 {
		return
	}
	at := strings.Index(haystack, needle)
	position := at + 1
	for i := 1; i <= at && !inBytes; i++ {
		if haystack[i]&0xc0 == 0x80 { // it continues a character
			position--
		}
	}
	lib.Xsqlite3_result_int64(tls, context, int64(position))
}

func sqlReplace(tls *libc.TLS, context uintptr, _ int32, values uintptr) {
	c := call{tls, context, values}
	s, ok0 := c.text(0)
	old, ok1 := c.text(1)
	with, ok2 := c.text(2)
	limit := lib.Xsqlite3_limit(tls, lib.Xsqlite3_context_db_handle(tls, context), lib.SQLITE_LIMIT_LENGTH, -1)
	switch {
	case !ok0 || !ok1:
	case old == "" || old[0] == 0:
		c.returnText(s)
	case !ok2:
	case int64(len(s))+int64(strings.Count(s, old))*int64(len(with)-len(old)) > int64(limit):
		lib.Xsqlite3_result_error_toobig(tls, context)
	default:
		c.returnText(strings.ReplaceAll(s, old, with))
	}
}

func sqlTrim(tls *libc.TLS, context uintptr, _ int32, values uintptr) {
	call{tls, context, values}.trim(strings.TrimFunc)
}

func sqlLTrim(tls *libc.TLS, context uintptr, _ int32, values uintptr) {
	call{tls, context, values}.trim(strings.TrimLeftFunc)
}

func sqlRTrim(tls *libc.TLS, context uintptr, _ int32, values uintptr) {
	call{tls, context, values}.trim(strings.TrimRightFunc)
}

func (c call) trim(trim func(string, func(rune) bool) string) {
	s, ok0 := c.text(0)
	characters, ok1 := c.text(1)
	if !ok0 || !ok1 {
		return
	}
	if len(characters) == 1 && characters[0] < utf8.RuneSelf { // as in the constraints, which each written row meets
		c.returnText(trim(s, func(r rune) bool { return r == rune(characters[0]) }))
		return
	}
	set := map[rune]bool{}
	for _, r := range characters {
		set[r] = true
	}
	c.returnText(trim(s, func(r rune) bool { return set[r] }))
}
