package h2

import (
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"
	"weak"

	"golang.org/x/net/http2"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

var (
	noWindow   = http2.Setting{ID: http2.SettingInitialWindowSize, Val: 0}
	hugeWindow = http2.Setting{ID: http2.SettingInitialWindowSize, Val: 1 << 30}
)

func TestARequestArrivesAsItWasSent(t *testing.T) {
	simulate(t, site, func(_ *testing.T, c *client) {
		c.want(c.get("/paid/%orderId%?a=%zz"), "/paid/%orderId%?a=%zz", "end")
		c.want(c.get("/fields", "z", "1", "cookie", "a=1", "a", "2", "cookie", "b=2"), "web.test[{z 1} {cookie a=1; b=2} {a 2}]", "end")
		id := c.post("/count", "content-length", "3")
		c.upload(id, 3)
		c.sendBlock(id, true, c.encode("x-sum", "42"))
		c.want(id, "3 <nil> [{x-sum 42}]", "end")
	})
}

func TestAResponseKeepsItsFieldsInOrder(t *testing.T) {
	long := strings.Repeat("v", 40<<10)
	simulate(t, func(w httpmsg.ResponseWriter, _ *httpmsg.Request) {
		_ = w.WriteHead(&httpmsg.Response{Status: 103, Header: httpmsg.Header{{Name: "Link", Value: "</a>"}}})
		_ = w.WriteHead(&httpmsg.Response{Status: 201, Length: 2, Header: httpmsg.Header{
			{Name: "X-MyAPP", Value: long}, {Name: "Content-Length", Value: "9"}, {Name: "Keep-Alive", Value: "1"}, {Name: "ETag", Value: "e"},
		}})
		_, _ = io.WriteString(w, "ok")
		_ = w.End(httpmsg.Header{{Name: "Content-Length", Value: "9"}, {Name: "X-Sum", Value: "42"}})
	}, func(t *testing.T, c *client) {
		id := c.get("/")
		c.want(id, "ok", "end")
		want := []string{":status=103", "link=</a>", ":status=201", "x-myapp=" + long, "content-length=2", "etag=e", "x-sum=42"}
		if got := c.reply(id).fields; !slices.Equal(got, want) {
			t.Errorf("the fields are %.30q", got)
		}
	}, http2.Setting{ID: http2.SettingHeaderTableSize, Val: 0})
}

func TestAResponseThatIsNotEndedIsReset(t *testing.T) {
	simulate(t, func(w httpmsg.ResponseWriter, r *httpmsg.Request) {
		_ = w.WriteHead(&httpmsg.Response{Status: 200, Length: 10, FromApp: true})
		_, _ = io.WriteString(w, "half")
		_ = w.Flush()
		if r.Target == "/short" {
			_ = w.End(nil)
		}
	}, func(_ *testing.T, c *client) {
		c.want(c.get("/returns"), "half", "INTERNAL_ERROR")
		c.want(c.get("/short"), "half", "INTERNAL_ERROR")
	})
	simulate(t, site, func(_ *testing.T, c *client) {
		c.want(c.get("/panic"), "", "INTERNAL_ERROR")
		c.wantAlive()
	})
}

func TestAnUploadThatIsNotNeededIsStoppedWithoutAnError(t *testing.T) {
	simulate(t, site, func(_ *testing.T, c *client) {
		id := c.post("/early")
		c.want(id, "/early", "end NO_ERROR")
		c.upload(id, 100<<10) // it was on its way
		c.sendBlock(id, true, c.encode("x-sum", "42"))
		c.want(id, "/early", "end NO_ERROR")
		c.wantAlive()
	})
}

func TestStalledUploadsHoldUpNoOther(t *testing.T) {
	simulate(t, site, func(t *testing.T, c *client) {
		const stalled = 40
		for range stalled {
			c.upload(c.post("/wait"), streamWindow)
		}
		id := c.post("/count")
		for sent := 0; sent < 8<<20; sent += streamWindow / 2 {
			c.settle()
			if sent+streamWindow/2 > streamWindow+c.windows[id] || stalled*streamWindow+sent > c.windows[0] {
				t.Fatalf("after %d bytes, the windows have grown by only %d and %d", sent, c.windows[id], c.windows[0])
			}
			c.upload(id, streamWindow/2)
		}
		c.ok(c.WriteData(id, true, nil))
		c.want(id, fmt.Sprint(8<<20, " <nil> []"), "end")
		if held := c.budget.Used(budget.Memory); held < stalled*streamWindow {
			t.Errorf("only %d bytes are charged", held)
		}
		c.upload(1, 1)
		c.want(1, "", "FLOW_CONTROL_ERROR")
	})
}

func TestUploadsBeyondTheBudgetAreReset(t *testing.T) {
	simulate(t, site, func(t *testing.T, c *client) {
		const uploads = 192 // a fifth more than fit
		for range uploads {
			c.upload(c.post("/wait"), streamWindow)
		}
		c.wantAlive()
		var evicted int
		for _, r := range c.replies {
			if r.end == "ENHANCE_YOUR_CALM" {
				evicted++
			}
		}
		if held := c.budget.Used(budget.Memory); evicted == 0 || evicted > uploads/4 || held > testMemory {
			t.Errorf("%d streams were reset, and %d bytes are held", evicted, held)
		}
	})
}

func TestDownloadsTakeTurnsAndASmallResponsePassesThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := dial(t, site, []http2.Setting{hugeWindow})
		c.ok(c.WriteWindowUpdate(0, 1<<30))
		downloads := []uint32{c.get("/large"), c.get("/large"), c.get("/large")}
		c.settle()
		small := c.get("/small")
		c.settle()
		c.listen()
		c.want(small, "/small", "end")
		if before := slices.Index(c.order, small); before*maxFrame > 4*maxBatch {
			t.Errorf("the small response came after %d frames", before)
		}
		for _, id := range downloads {
			c.want(id, strings.Repeat("x", 4<<20), "end")
			if share := len(slices.DeleteFunc(slices.Clone(c.order[:300]), func(other uint32) bool { return other != id })); share < 60 {
				t.Errorf("stream %d had %d of the first 300 frames", id, share)
			}
		}
	})
}

func TestAbortEndsAWriteToAClientThatDoesNotRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ended := make(chan error, 1)
		c := dial(t, func(w httpmsg.ResponseWriter, _ *httpmsg.Request) {
			_ = w.WriteHead(&httpmsg.Response{Status: 200, Length: httpmsg.UnknownLength, FromApp: true})
			time.AfterFunc(time.Hour, w.Abort)
			_, err := w.Write(make([]byte, 4<<20))
			ended <- err
		}, []http2.Setting{hugeWindow})
		c.ok(c.WriteWindowUpdate(0, 1<<30))
		id, began := c.get("/"), time.Now()
		if err := <-ended; err == nil || time.Since(began) < time.Hour {
			t.Errorf("the write ended after %s with %v", time.Since(began), err)
		}
		c.listen()
		if c.reply(id).end != "INTERNAL_ERROR" {
			t.Errorf("the stream ended with %q", c.reply(id).end)
		}
	})
}

func TestOnlyAnAppsAnswerMayWaitForEver(t *testing.T) {
	simulate(t, site, func(_ *testing.T, c *client) {
		own, apps := c.get("/own"), c.get("/app")
		time.Sleep(httpmsg.AnswerTimeout + alarmGap)
		c.want(own, "", "CANCEL")
		time.Sleep(time.Hour)
		c.ok(c.WriteWindowUpdate(apps, 100))
		c.want(apps, "/app", "end")
	}, noWindow)
}

func TestWhatAClientOwesHasADeadline(t *testing.T) {
	simulate(t, site, func(t *testing.T, c *client) {
		id := c.post("/count")
		for range 3 {
			time.Sleep(httpmsg.BodyTimeout - time.Second)
			c.upload(id, 1)
		}
		time.Sleep(httpmsg.BodyTimeout + alarmGap)
		c.want(id, fmt.Sprint(3, " ", httpmsg.ErrBodyTimeout, " []"), "end NO_ERROR")
		time.Sleep(testIdle - time.Second)
		if c.isClosed() {
			t.Error("the idle connection was closed early")
		}
		time.Sleep(time.Second + alarmGap)
		c.wantExpelled(http2.ErrCodeNo)
	})
	simulate(t, site, func(_ *testing.T, c *client) {
		c.get("/wait")
		c.ok(c.WriteHeaders(http2.HeadersFrameParam{StreamID: 3, BlockFragment: c.encode(head("GET", "/")...)}))
		time.Sleep(httpmsg.HeadTimeout)
		c.wantExpelled(http2.ErrCodeProtocol)
	})
}

func TestADrainRefusesNoRequestThatWasOnItsWay(t *testing.T) {
	simulate(t, site, func(t *testing.T, c *client) {
		c.wantAlive()
		c.drain()
		c.settle()
		crossing := c.post("/count")
		c.ok(c.WritePing(true, c.pings[0]))
		c.want(c.get("/late"), "", "REFUSED_STREAM")
		time.Sleep(time.Second)
		c.ok(c.WriteData(crossing, true, []byte("x")))
		c.want(crossing, "1 <nil> []", "end")
		c.listening.Wait() // for the server's side to close
		if want := []string{"NO_ERROR 2147483647", "NO_ERROR 3"}; !slices.Equal(c.goAways, want) {
			t.Errorf("the GOAWAYs were %q", c.goAways)
		}
	})
}

// largeHead has a response wait with a head that no buffer has room for.
func largeHead(status int) *httpmsg.Response {
	return &httpmsg.Response{Status: status, FromApp: status >= 200, Header: httpmsg.Header{{Name: "a", Value: strings.Repeat("v", 60<<10)}}}
}

func TestALargeHeadWithoutABodyIsChargedWhileItWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const streams = 100
		c := dial(t, func(w httpmsg.ResponseWriter, _ *httpmsg.Request) {
			_ = w.WriteHead(largeHead(204))
			_ = w.End(nil)
		}, nil)
		for range streams {
			c.get("/")
		}
		c.settle()
		if c.budget.Used(budget.Memory) < (streams-10)*(streamCost+60<<10) {
			t.Errorf("only %d bytes are charged", c.budget.Used(budget.Memory))
		}
	})
}

func TestARequestIsGoneWhenItsClientTakesNoInterimResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gone := make(chan error, 1)
		c := dial(t, func(w httpmsg.ResponseWriter, r *httpmsg.Request) {
			for w.WriteHead(largeHead(103)) == nil {
			}
			time.Sleep(time.Second)
			gone <- r.Gone()
		}, nil)
		c.get("/")
		if <-gone == nil {
			t.Error("the stream was reset, and its handler would wait on for the app")
		}
	})
}

func TestAnIdleConnectionKeepsNothingOfItsLastHead(t *testing.T) {
	var target weak.Pointer[byte]
	simulate(t, func(w httpmsg.ResponseWriter, r *httpmsg.Request) {
		target = weak.Make(unsafe.StringData(r.Target))
		answer(w, httpmsg.Response{Status: 200, FromApp: true}, "ok")
	}, func(t *testing.T, c *client) {
		c.want(c.get("/"+strings.Repeat("a", 60<<10)), "ok", "end")
		runtime.GC()
		if target.Value() != nil {
			t.Error("the target is still in memory")
		}
	})
}
