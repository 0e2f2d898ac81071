package proxyheader

import (
	"bufio"
	"io"
	"net"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/pires/go-proxyproto"
)

func TestAHeaderMayComeInPiecesOrNotAtAll(t *testing.T) {
	const request = "POST / HTTP/1.1\r\n\r\n"
	client := &net.TCPAddr{IP: net.IPv4(192, 0, 2, 7), Port: 1}
	for version := range byte(3) {
		var header []byte
		if version > 0 {
			header, _ = proxyproto.HeaderProxyFromAddrs(version, client, client).Format()
		}
		in := bufio.NewReader(iotest.OneByteReader(strings.NewReader(string(header) + request)))
		named, err := Read(in)
		rest, _ := io.ReadAll(in)
		if err != nil || string(rest) != request || (named != nil) != (version > 0) || (named != nil && named.String() != client.String()) {
			t.Errorf("version %d: got %v, %v and then %q", version, named, err, rest)
		}
	}
}
