package lookup

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestConcurrentQuestionsShareCallsThatBeginAfterThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type answer struct {
			began     time.Time
			questions []int
		}
		var calls atomic.Int64
		b := newBatcher(func(_ context.Context, _ string, questions []int) (answer, error) {
			calls.Add(1)
			defer time.Sleep(100 * time.Millisecond)
			return answer{time.Now(), questions}, nil
		})
		defer b.close()

		var askers sync.WaitGroup
		for question := range 3000 {
			time.Sleep(50 * time.Microsecond)
			askers.Go(func() {
				asked := time.Now()
				got, err := b.ask(t.Context(), "edge", []int{question})
				if err != nil || got.began.Before(asked) || len(got.questions) > maxBatch || !slices.Contains(got.questions, question) {
					t.Errorf("question %d, asked at %v, got %d answers from %v, and %v", question, asked, len(got.questions), got.began, err)
				}
			})
		}
		askers.Wait()
		if calls.Load() > 20 {
			t.Errorf("3,000 questions took %d calls", calls.Load())
		}
	})
}

func TestQuestionsThatWereGivenUpAreNotSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int64
		b := newBatcher(func(context.Context, string, []int) (int, error) {
			calls.Add(1)
			time.Sleep(time.Minute)
			return 0, nil
		})
		defer b.close()
		for range 3 * maxCallsPerMember {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			if _, err := b.ask(ctx, "edge", make([]int, maxBatch)); err == nil {
				t.Error("a silent member answered")
			}
			cancel()
		}
		time.Sleep(time.Hour)
		synctest.Wait()
		if calls.Load() != maxCallsPerMember || len(b.queues) != 0 {
			t.Errorf("%d calls were made, and %d queues are left", calls.Load(), len(b.queues))
		}
	})
}
