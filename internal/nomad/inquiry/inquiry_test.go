package inquiry

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"nomad-bridge-cni/internal/nomad"
)

const patience = 5 * time.Second

var nameQuestion = Question[string]{Topic: "name"}

func always[T any](q Question[T], value T) Responder {
	return Respond(q, func(context.Context) (T, error) { return value, nil })
}

// startAgent runs one until stop is called, or the test ends.
func (s *servers) startAgent(name string, responders ...Responder) (stop func()) {
	ctx, cancel := context.WithCancel(s.t.Context())
	var running sync.WaitGroup
	self := func() Node { return Node{ID: name, Name: name, Records: []string{"records/" + name}} }
	running.Go(func() {
		Server{Connect: s.connect, ID: name, Self: self, Responders: responders, Failed: func(error) {}}.Serve(ctx)
	})
	stop = func() {
		cancel()
		running.Wait()
	}
	s.t.Cleanup(stop)
	synctest.Wait()
	return stop
}

// asker expects each of the nodes twice: as a client and by a record.
func (s *servers) asker(names ...string) Asker {
	client, err := s.connect()
	if err != nil {
		s.t.Fatal(err)
	}
	a := Asker{Store: client, Patience: patience}
	for _, name := range names {
		identify := func(context.Context) (*Expected, error) { return &Expected{Name: name}, nil }
		a.Roll.Records = append(a.Roll.Records, Record{"records/" + name, identify})
		a.Roll.Clients = append(a.Roll.Clients, Expected{Name: name, Client: "client-" + name})
	}
	return a
}

func ask[T any](t *testing.T, a Asker, q Question[T]) (answers map[string]T, unanswered []Unanswered, took time.Duration) {
	t.Helper()
	start := time.Now()
	answers = map[string]T{}
	outcome, err := Ask(t.Context(), a, q, func(n Node, value T) { answers[n.Name] = value })
	if err != nil {
		t.Error(err)
	}
	return answers, outcome.Unanswered, time.Since(start)
}

func prints[T any](t *testing.T, what string, got T, want string) {
	t.Helper()
	if fmt.Sprint(got) != want {
		t.Errorf("%s: got %v, want %s", what, got, want)
	}
}

func TestOnlySilentNodesAreWaitedForAndOnlyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServers(t)
		s.startAgent("a", always(nameQuestion, "first"))
		stop := s.startAgent("b", always(nameQuestion, "second"))
		a := s.asker("a", "b")
		a.Roll.Records = append(a.Roll.Records,
			Record{"records/released", func(context.Context) (*Expected, error) { return nil, nil }},
			Record{"records/old", func(context.Context) (*Expected, error) { return &Expected{Name: "old", Mute: "too old"}, nil }})
		answers, unanswered, took := ask(t, a, nameQuestion)
		prints(t, "the answers", answers, "map[a:first b:second]")
		prints(t, "the unanswered", unanswered, "[{old  too old}]")
		prints(t, "whether it was quick", took < time.Second, "true")

		// The answer that b has left is no answer to the next question.
		stop()
		answers, a.GivenUp, took = ask(t, a, nameQuestion)
		prints(t, "the answers without b", answers, "map[a:first]")
		prints(t, "the unanswered without b", a.GivenUp, "[{b  "+silent+"} {old  too old}]")
		prints(t, "the wait for b", took.Round(time.Second), patience.String())
		_, unanswered, took = ask(t, a, nameQuestion)
		prints(t, "the unanswered again", unanswered, fmt.Sprint(a.GivenUp))
		prints(t, "whether it was quick again", took < time.Second, "true")
	})
}

func TestAnswerThatBeganBeforeTheQuestionIsNotTaken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServers(t)
		q := Question[time.Time]{Topic: "slow"}
		s.startAgent("a", always(nameQuestion, "first"), Respond(q, func(context.Context) (time.Time, error) {
			began := time.Now()
			time.Sleep(time.Second)
			return began, nil
		}))
		var askers sync.WaitGroup
		for range 8 {
			askers.Go(func() {
				asked := time.Now()
				if answers, _, _ := ask(t, s.asker("a"), q); answers["a"].Before(asked) {
					t.Errorf("the question of %v has an answer of %v", asked, answers["a"])
				}
			})
			askers.Go(func() {
				answers, _, _ := ask(t, s.asker("a"), nameQuestion)
				prints(t, "the other topic's answers", answers, "map[a:first]")
			})
			time.Sleep(300 * time.Millisecond)
		}
		askers.Wait()
	})
}

func TestJunkInTheQuestionDoesNoHarm(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServers(t)
		s.startAgent("a", always(nameQuestion, "first"))
		client, _ := s.connect()
		if _, err := client.Put(t.Context(), questionPath, map[string]string{"../x": strings.Repeat("x", nomad.MaxSize-4)}); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Second)
		prints(t, "the answers to junk", s.answers(), "map[]")
		answers, _, _ := ask(t, s.asker("a"), nameQuestion)
		prints(t, "the answers", answers, "map[a:first]")
	})
}

func TestBusyServersFailNoQuestion(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServers(t)
		s.startAgent("a", always(nameQuestion, "first"))
		a := s.asker("a")
		ask(t, a, nameQuestion)
		s.mu.Lock()
		s.busy = true
		s.mu.Unlock()
		answers, _, _ := ask(t, a, nameQuestion)
		prints(t, "the answers", answers, "map[a:first]")
	})
}

func TestIdleAgentLeavesTheLeaderAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServers(t)
		s.startAgent("a", always(nameQuestion, "first"))
		time.Sleep(time.Second)
		s.count()
		for range 600 {
			s.mu.Lock()
			s.index++ // Some other variable changes.
			close(s.changed)
			s.changed = make(chan struct{})
			s.mu.Unlock()
			time.Sleep(100 * time.Millisecond)
		}
		if requests, forLeader := s.count(); requests > 3 || forLeader > 0 {
			t.Errorf("in a minute it has made %d requests, %d of them to the leader", requests, forLeader)
		}
	})
}

func TestAnswersAreRemoved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServers(t)
		s.startAgent("a", always(nameQuestion, "first"))
		kill := s.startAgent("b", always(nameQuestion, "second"))
		ask(t, s.asker("a", "b"), nameQuestion)
		kill()
		time.Sleep(answerLife + time.Second)
		if left := s.answers(); len(left) != 1 || left["name/b"] == 0 {
			t.Errorf("after a minute there are %v", left)
		}
		s.startAgent("c", always(nameQuestion, "third"))
		time.Sleep(3 * answerLife)
		prints(t, "the answers after another agent has started", s.answers(), "map[]")

		s.refusesDestroy = true
		ask(t, s.asker("a", "c"), nameQuestion)
		time.Sleep(answerLife + time.Second)
		prints(t, "the answers under an old token", s.answers(), "map[name/a:0 name/c:0]")
	})
}

// noise cannot be compressed.
type noise []uint64

func (n noise) Shorter() (noise, bool) { return n[:len(n)/2], len(n) > 0 }

func TestFailedAndLargeAnswersAreNamed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServers(t)
		random := rand.New(rand.NewPCG(1, 2))
		large := make(noise, 20_000)
		for i := range large {
			large[i] = random.Uint64()
		}
		q := Question[noise]{Topic: "noise"}
		s.startAgent("cut", always(q, large))
		s.startAgent("failing", Respond(q, func(context.Context) (noise, error) { return nil, errors.New("the disk is gone") }))
		s.startAgent("large", always(Question[[]uint64]{Topic: q.Topic}, []uint64(large)))
		s.startAgent("other", always(Question[string]{Topic: q.Topic}, "text"))
		answers, unanswered, took := ask(t, s.asker("cut", "failing", "large", "other"), q)
		if part := answers["cut"]; len(answers) != 1 || len(part) < 1000 || !slices.Equal(part, large[:len(part)]) || took > time.Second {
			t.Errorf("%d nodes have answered in %s, and one with %d numbers", len(answers), took, len(part))
		}
		phrases := []string{"only in part", "the disk is gone", "too large", "cannot be read"}
		if !slices.EqualFunc(unanswered, phrases, func(u Unanswered, phrase string) bool { return strings.Contains(u.Reason, phrase) }) {
			t.Errorf("unanswered: %q", unanswered)
		}
	})
}

func TestChangesAreFollowedThroughARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServers(t)
		q := Question[int64]{Topic: "revision", Follow: true}
		var revision atomic.Int64
		responder := Respond(q, func(context.Context) (int64, error) { return revision.Load(), nil })
		stop := s.startAgent("a", responder)
		var seen []int64
		var watching sync.WaitGroup
		watching.Go(func() {
			take := func(_ Node, value int64) { seen = slices.Compact(append(seen, value)) }
			if _, err := Watch(t.Context(), s.asker("a"), q, take, func(int) bool { return slices.Contains(seen, 2) }); err != nil {
				t.Error(err)
			}
		})
		time.Sleep(3 * questionLife)
		revision.Store(1)
		time.Sleep(time.Second)
		stop()
		revision.Store(2)
		s.startAgent("a", responder)
		watching.Wait()
		prints(t, "the revisions", seen, "[0 1 2]")
	})
}
