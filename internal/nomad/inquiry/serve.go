package inquiry

import (
	"context"
	"crypto/sha256"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad"
)

const (
	// questionWait is how long a query waits for a question. A restored snapshot ends no query, so that is
	// how long an agent can be deaf after one.
	questionWait = 20 * time.Second
	// shortestRest is the least time between two answers on one topic.
	shortestRest = 200 * time.Millisecond
	// requestTime bounds a write.
	requestTime = 20 * time.Second
)

// Responder answers one question.
type Responder struct {
	topic  string
	follow bool
	answer func(context.Context, Node) draft
}

// draft is a reply that has not been packed yet.
type draft interface {
	sum() [sha256.Size]byte
	// pack returns the variable's item.
	pack() (string, error)
}

// Respond returns the responder that answers with what a function returns. An error is passed on to the asker.
func Respond[T any](q Question[T], give func(context.Context) (T, error)) Responder {
	answer := func(ctx context.Context, self Node) draft {
		value, err := give(ctx)
		if err != nil {
			return reply[T]{Node: self, Error: fmt.Sprintf("%.500s", cnierr.Message(err))}
		}
		return reply[T]{Node: self, Value: value}
	}
	return Responder{topic: q.Topic, follow: q.Follow, answer: answer}
}

// Server is an agent's side.
type Server struct {
	Connect nomad.Connect
	// ID is that of the Node which Self describes.
	ID         string
	Self       func() Node
	Responders []Responder
	// Failed gets every error. It may be called from several goroutines.
	Failed func(error)
}

// Serve answers questions until ctx ends.
func (s Server) Serve(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	var desks []*desk
	for _, r := range s.Responders {
		d := &desk{Server: s, Responder: r, wake: make(chan struct{}, 1)}
		desks = append(desks, d)
		running.Go(func() {
			pace.Runner{Wake: d.wake}.Run(ctx, func(woken bool) pace.Next { return d.work(ctx, woken) })
		})
	}

	l := listener{desks: desks}
	var firstContact sync.Once
	nomad.Repeat(ctx, s.Connect, nomad.Retry{}, func(client *nomad.Client, after uint64) (uint64, time.Duration, error) {
		index, rest, err := l.await(ctx, client, after)
		if err == nil {
			firstContact.Do(func() { running.Go(func() { s.removeLeftovers(ctx) }) })
		}
		return index, rest, err
	}, s.Failed)
}

// request runs f over a new connection, so that an idle agent keeps none for it.
func (s Server) request(ctx context.Context, f func(context.Context, *nomad.Client) error) error {
	client, err := s.Connect()
	if err == nil {
		defer client.Close()
		limited, cancel := context.WithTimeout(ctx, requestTime)
		defer cancel()
		err = f(limited, client)
	}
	if err != nil && ctx.Err() == nil {
		s.Failed(err)
	}
	return err
}

// listener waits for questions, and wakes the desks.
type listener struct {
	desks []*desk
	// seen has the variable's items as they were last read. It is nil before the first read.
	seen map[string]string
	// triedToCreate means that the variable has been missing since an attempt to create it.
	triedToCreate bool
}

func (l *listener) await(ctx context.Context, client *nomad.Client, after uint64) (uint64, time.Duration, error) {
	const rest, restWhileMissing = 50 * time.Millisecond, 3 * time.Second
	client.Wait = questionWait
	v, index, err := client.AnyServer().AwaitVariable(ctx, questionPath, after)
	switch {
	case err != nil:
		return 0, 0, err
	case v.Index != 0:
		l.triedToCreate = false
		l.hear(v)
		return index, rest, nil
	}

	// The wait for a missing variable ends whenever any other variable changes, so it is created.
	l.seen = noQuestions()
	if l.triedToCreate {
		return index, restWhileMissing, nil
	}
	l.triedToCreate = true
	if client.CheckNamespace(ctx) == nil {
		// Another agent may be quicker, or the token may lack the right. The next read tells.
		_, _ = client.Write(ctx, questionPath, nomad.Variable{Items: noQuestions()})
	}
	return 0, rest, nil
}

func (l *listener) hear(v nomad.Variable) {
	stands := l.seen != nil || isRecent(v)
	for _, d := range l.desks {
		tag := v.Items[d.topic]
		if stands && tag != "" && tag != l.seen[d.topic] {
			d.asked.Store(v.Index)
			pace.Wake(d.wake)
		}
	}
	l.seen = v.Items
}

// desk answers the questions on one topic. It writes this node's answer to a variable, and later removes that.
type desk struct {
	Server
	Responder
	wake chan struct{}
	// asked is the index of the latest question.
	asked atomic.Uint64

	// askedAt is when that question was noticed. answered is the index of the latest question whose answer has been written.
	askedAt  time.Time
	answered uint64
	// sum is that answer's, and index its variable's, which is 0 while there is none.
	sum   [sha256.Size]byte
	index uint64
}

func (d *desk) path() string { return topicDir(d.topic) + d.ID }

// work answers for as long as a question stands, and later removes the answer.
func (d *desk) work(ctx context.Context, woken bool) pace.Next {
	if woken {
		d.askedAt = time.Now()
	}
	expiry := d.askedAt.Add(answerLife)
	switch {
	case d.hasToAnswer():
	case d.index == 0:
		return pace.Next{}
	case time.Now().Before(expiry):
		return pace.Next{Due: expiry}
	case d.withdraw(ctx, d.path(), d.index) != nil:
		return pace.Next{Due: time.Now().Add(answerLife)}
	default:
		d.index = 0
		return pace.Next{}
	}

	rest := d.respond(ctx)
	return pace.Next{NotBefore: time.Now().Add(rest), Due: time.Now()}
}

func (d *desk) hasToAnswer() bool {
	stands := time.Since(d.askedAt) < questionLife
	return stands && (d.follow || d.answered != d.asked.Load())
}

// respond writes an answer, unless the variable has it already. It returns how long to rest: however often it is
// asked, a topic takes at most half of the time.
func (d *desk) respond(ctx context.Context) (rest time.Duration) {
	const restAfterFailure = 2 * time.Second
	asked := d.asked.Load()
	start := time.Now()
	answer := d.answer(ctx, d.Self())
	sum := answer.sum()
	rest = max(shortestRest, time.Since(start))
	if asked == d.answered && sum == d.sum {
		return rest
	}

	err := d.request(ctx, func(ctx context.Context, client *nomad.Client) error {
		item, err := answer.pack()
		if err != nil {
			return err
		}
		index, err := client.Put(ctx, d.path(), itemsOf(asked, item))
		if err == nil {
			d.answered, d.sum, d.index = asked, sum, index
		}
		return err
	})
	if err != nil {
		return max(rest, restAfterFailure)
	}
	return rest
}
