// Package inquiry lets a program anywhere ask a question of every node's agent, through Nomad Variables. It
// knows nothing of what is asked, and builds on every system. Below [Dir] there are:
//
//	question             one item for each topic that has been asked of late
//	answers/TOPIC/NODE   a node's latest answer, which the node removes after a minute
//
// An idle agent holds one blocking read of the question, which any server answers.
//
// A question has a topic and no arguments. So whoever may write that one variable can make agents answer,
// at a pace that they set themselves, and can do nothing else. Askers share the answers too: each says which
// version of the question's variable the agent had seen, and is good for everyone who had asked by then.
//
// No variable lists the agents. An asker brings its own list of the nodes that it expects, and each
// answer says which entries of such lists are the node's.
//
//	question.go   topics, and the variable in which they are asked
//	reply.go      an answer's variable
//	ask.go        asks, and collects the answers
//	roll.go       tells who has not answered
//	serve.go      the agent's side
//	tidy.go       removes answers
package inquiry
