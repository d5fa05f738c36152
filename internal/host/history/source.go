package history

import (
	"bytes"
	"strings"
)

// source is whatever gets one share of the archive: a job, as far as the lines tell.
// Repairs, which belong to no container, are a source too.
type source struct {
	namespace, job string
	// network and ports tell apart the containers that have no job. Their IDs would not do,
	// since a job that crashes in a loop may get a new one each time.
	network string
	ports   int
	// failed means that every event of the container was a failure. Such containers have a
	// share of their own, so that a job's failures do not push out the record of what it has held.
	failed bool
}

// sourcesOf returns the source of each line. All lines of a container have the same, although
// some of them may lack its job or its ports.
func sourcesOf(lines [][]byte) []source {
	containerIDs := make([]string, len(lines))
	byContainer := map[string]source{}
	for i, line := range lines {
		id, s := skim(line)
		containerIDs[i] = id
		if earlier, seen := byContainer[id]; seen {
			s = earlier.merge(s)
		}
		byContainer[id] = s
	}
	sources := make([]source, len(lines))
	for i, id := range containerIDs {
		sources[i] = byContainer[id]
	}
	return sources
}

// merge combines what two lines say about one container.
func (s source) merge(other source) source {
	merged := s
	otherTellsMore := s.job == "" && (other.job != "" || other.ports > s.ports)
	if otherTellsMore {
		merged = other
	}
	merged.failed = s.failed && other.failed
	return merged
}

// skim finds a line's container and source without decoding it, which would be several times
// slower. A quote within a JSON string is escaped, so no value can pass for a key. The keys
// are in the order of Entry's fields.
func skim(line []byte) (containerID string, s source) {
	head, portsAndRest, hasPorts := bytes.Cut(line, []byte(`"ports":[`))
	ports, tail, _ := bytes.Cut(portsAndRest, []byte("]"))
	if !hasPorts {
		tail = line
	}
	s.failed = bytes.Contains(tail, []byte(`"error":"`))
	s.job = parentJob(textAfter(head, `"id":"`))
	if s.job == "" {
		s.network = textAfter(head, `"network":"`)
		s.ports = bytes.Count(ports, []byte("{"))
	} else {
		s.namespace = textAfter(head, `"namespace":"`)
	}
	return textAfter(head, `"containerID":"`), s
}

// textAfter returns what lies between the prefix and the next quote, or "".
func textAfter(line []byte, prefix string) string {
	_, rest, _ := bytes.Cut(line, []byte(prefix))
	text, _, _ := bytes.Cut(rest, []byte(`"`))
	return string(text)
}

// parentJob takes off what Nomad adds to the ID for each run of a periodic or parameterized job.
func parentJob(id string) string {
	id, _, _ = strings.Cut(id, "/periodic-")
	id, _, _ = strings.Cut(id, "/dispatch-")
	return id
}
