package pipe

import "io"

// A Plain is a [Conn] but for Wait.
type Plain interface {
	io.ReadWriteCloser
	CloseWrite() error
	Abort()
}

// Peeking gives a connection a Wait, which reads a little ahead.
func Peeking(conn Plain) Conn { return &peeking{Plain: conn} }

type peeking struct {
	Plain
	ahead []byte
	err   error
	peek  [peekSize]byte
}

func (c *peeking) Wait() error {
	for len(c.ahead) == 0 && c.err == nil {
		var n int
		n, c.err = c.Plain.Read(c.peek[:])
		c.ahead = c.peek[:n]
	}
	if len(c.ahead) > 0 {
		return nil
	}
	return c.err
}

func (c *peeking) Read(p []byte) (int, error) {
	if len(c.ahead) == 0 && c.err == nil {
		return c.Plain.Read(p)
	}
	if err := c.Wait(); err != nil {
		return 0, err
	}
	n := copy(p, c.ahead)
	c.ahead = c.ahead[n:]
	return n, nil
}
