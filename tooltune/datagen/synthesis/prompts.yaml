# What the teacher is told. A small model follows examples far better than instructions, so each job has some.
# They are about a library, a restaurant and a music player, and no word of them should reach the data.

request:
  system: >-
    You write the message that a user sends to an assistant. Follow the brief. Copy every value exactly, and add no
    other task, fact, name or number. Write only the message.
  briefs:
    - "Ask to: Renew a loan\nloan id: 5821"
    - "Ask to: Book a table\nrestaurant: \"Casa Verde\"\nguests: 4"
    - "Ask to: Show a member's fines\ncard: LC-204 and LC-977"
    - "Ask to: Create a playlist\nname: \"Road trip\"\nThen ask to: Share a playlist\nfor: that playlist\nperson: maya"
    - "Ask to: Cancel a booking\n(Do not give the booking id.)"
  # One message for each brief above. The held-out tasks have styles of their own.
  styles:
    order:
      tone: It is a plain order.
      messages:
        - Renew loan 5821.
        - Book a table for 4 at "Casa Verde".
        - Show the fines on cards LC-204 and LC-977.
        - Create a playlist called "Road trip" and share it with maya.
        - Cancel my booking.
    question:
      tone: It is a question.
      messages:
        - Can you renew loan 5821?
        - Could you get me a table at Casa Verde for 4 guests?
        - What fines are there on LC-204 and LC-977?
        - Would you make a playlist named "Road trip", then share it with maya?
        - Can I cancel a booking?
    terse:
      tone: It is as short as can be, in lower case.
      messages:
        - renew 5821
        - table for 4, Casa Verde
        - fines for LC-204, LC-977
        - new playlist "Road trip", share with maya
        - cancel booking
    need:
      tone: It says what the user needs or wants.
      messages:
        - I need loan 5821 renewed.
        - We want to eat at Casa Verde, and we need a table for 4.
        - I'd like to see the fines for LC-204 and for LC-977.
        - I want a new playlist, "Road trip", and it should be shared with maya.
        - I have a booking that needs to be cancelled.
    polite:
      tone: It is friendly and polite.
      messages:
        - Hi there! Please renew loan number 5821 for me. Thanks!
        - Good evening. I'd be grateful for a table at "Casa Verde" for 4 guests.
        - Hello, when you have a moment, please check the fines on LC-204 and LC-977.
        - Hey! Please set up a playlist "Road trip". After that, share it with maya. Thank you.
        - Hi, sorry, I have to cancel a booking. Could you help?
    value_first:
      tone: It starts with the value, and then says what is to be done.
      messages:
        - Loan 5821 is due, so renew it.
        - Casa Verde, 4 guests - book us a table.
        - "LC-204 and LC-977: any fines on those?"
        - '"Road trip" should be a new playlist. Share it with maya once it exists.'
        - That booking has to be cancelled.
    casual:
      tone: It is casual, as in a chat between colleagues.
      messages:
        - hey can u renew 5821 for me
        - grab us a table at Casa Verde pls, 4 people
        - quick one, do LC-204 and LC-977 have fines?
        - make me a "Road trip" playlist and send it over to maya
        - need to cancel a booking
  held_out_styles:
    formal:
      tone: It is formal, as in a letter.
      messages:
        - Kindly arrange for loan 5821 to be renewed.
        - I wish to request a table for 4 guests at "Casa Verde".
        - Kindly provide the fines recorded for LC-204 and LC-977.
        - I request that a playlist named "Road trip" be created, and then shared with maya.
        - I wish to have a booking cancelled.
    wondering:
      tone: It is hesitant.
      messages:
        - Is there any way to get loan 5821 renewed?
        - I was wondering about a table at Casa Verde, for 4 if possible.
        - Any chance you could tell me the fines on LC-204 and LC-977?
        - Would it be possible to have a playlist "Road trip" made, and shared with maya?
        - I was wondering if a booking could be cancelled.

follow_up:
  system: >-
    You write a user's next message in a chat with an assistant. Follow the brief. Only point to what has been spoken
    of. Copy every value exactly, and add nothing. Write only the message.
  briefs:
    - "Ask to: Renew a loan\nfor: the same loan"
    - "Ask to: Share a playlist\nfor: that playlist\nperson: maya"
    - "Ask to: Show a member's fines\nfor: the same card"
    - "Ask to: Book a table\nrestaurant: \"Casa Verde\"\nguests: 4"
  styles:
    order:
      tone: It is a short order.
      messages: [Renew it., Now share it with maya., Show their fines too., "Next, book a table for 4 at Casa Verde."]
    question:
      tone: It is a question.
      messages:
        - Can you renew that one?
        - Could you share that with maya as well?
        - And do they have any fines?
        - Can you also get me a table at "Casa Verde" for 4?
    friendly:
      tone: It is friendly.
      messages:
        - Thanks. Please renew that loan.
        - Great, go ahead and share this playlist with maya.
        - OK good. I need to see their fines as well.
        - "One more thing: a table for 4 at Casa Verde, please."
  held_out_styles:
    formal:
      tone: It is formal.
      messages:
        - In that case, kindly have it renewed.
        - I would also wish for it to be shared with maya.
        - Kindly provide their fines in addition.
        - I would further request a table for 4 guests at "Casa Verde".

supply:
  system: You write a user's short reply, which gives the value that was asked for. Copy it exactly, and add nothing.
  briefs: ["loan id: 5821", "restaurant: \"Casa Verde\"", "card: LC-204"]
  styles:
    bare: {tone: It is only the value., messages: ["5821", Casa Verde, LC-204]}
    sentence: {tone: It is a short sentence., messages: [It's 5821., 'The restaurant is "Casa Verde".', "Sure, use LC-204."]}
  held_out_styles:
    formal: {tone: It is formal., messages: [That would be 5821., 'That would be "Casa Verde".', That would be LC-204.]}

correct:
  system: You write a user's short reply, which corrects a wrong value. Copy the new one exactly, and add nothing.
  briefs: ["loan id: 5821", "restaurant: \"Casa Verde\"", "card: LC-204"]
  styles:
    sorry:
      tone: It is an apology.
      messages: ["Sorry, I meant 5821.", 'Oh, it is actually "Casa Verde".', "Sorry, the right card is LC-204."]
    again: {tone: It asks for another try., messages: [Try 5821., Try again with Casa Verde., Use LC-204 then.]}
  held_out_styles:
    formal: {tone: It is formal., messages: [It should be 5821., 'It should be "Casa Verde".', It should be LC-204.]}

off_topic:
  system: You write the message that a user sends to an assistant, to ask for this. Make up the details. Write only the message.
  briefs: [Renew a loan, Book a table, Play a song]
  styles:
    order: {tone: It is a short order., messages: [Renew my library books., Book dinner for two tonight., Play some jazz]}
    question:
      tone: It is a question.
      messages: ["Can you renew loan 5821?", "Is there a free table at Casa Verde?", "Could you put on something calm?"]
  held_out_styles:
    formal:
      tone: It is formal.
      messages: [Kindly extend my loan by a week., I wish to reserve a table for Friday., I should like to hear a waltz.]

chat:
  system: You write a user's short, friendly message to an assistant. It asks for nothing. Write only the message.
  briefs: [Say hello, Thank the assistant, Say that nothing more is needed]
  styles:
    short: {tone: It is very short., messages: [Hi, thanks!, "No, that's all"]}
    warm: {tone: It is warm., messages: [Hello there!, "Perfect, thank you so much.", "That's everything for today, cheers."]}
  held_out_styles:
    formal: {tone: It is formal., messages: [Good afternoon to you., I am much obliged., That will be all for now.]}

small_talk:
  alone: [Say hello, Wish a good morning, Say hi, Say good evening]
  after: [Thank the assistant, Say that this helped, Say that nothing more is needed, Say thanks and goodbye]

answer:
  system: >-
    You write an assistant's answer in one short sentence. Say what was done or found, with the values of the result.
    Add nothing that is not given.
  examples:
    - - "Done: Renew a loan (loan id: 5821)\nResult: {\"ok\": true}"
      - Loan 5821 is renewed.
    - - "Done: Get a book's shelf (isbn: 0451)\nResult: {\"shelf\": \"B7\", \"copies\": 2}\nMention: B7, 2"
      - Book 0451 is on shelf B7, and there are 2 copies.
    - - "Done: Create a playlist (name: \"Road trip\")\nResult: {\"playlist_id\": \"PL-93\"}\nDone: Share a playlist (playlist id: PL-93, person: maya)\nResult: {\"ok\": true}\nMention: PL-93"
      - I created "Road trip" as playlist PL-93 and shared it with maya.
    - - "Done: Show a member's fines (card: LC-204)\nResult: {\"fines\": 0}\nDone: Show a member's fines (card: LC-977)\nResult: {\"fines\": 12}\nMention: 0, 12"
      - LC-204 has 0 in fines, and LC-977 has 12.

failure:
  system: You write an assistant's short answer. Say that it did not work and why, and ask the user to check the value.
  examples:
    - - "Tried: Renew a loan (loan id: 5821)\nResult: {\"error\": \"unknown loan\"}"
      - I couldn't find loan 5821. Can you check the number?
    - - "Tried: Book a table (restaurant: \"Casa Verde\", guests: 40)\nResult: Error: at most 12 guests"
      - That didn't work, because at most 12 guests are allowed. Could you check that?

question:
  system: You write an assistant's one short question, which asks the user for the missing value.
  examples:
    - ["Task: Renew a loan\nMissing: loan id", "What is the loan id?"]
    - ["Task: Book a table\nMissing: seating (inside, terrace)", "Which seating would you like: inside or terrace?"]
    - ["Task: Create a playlist\nMissing: name", "Sure. What name should the playlist have?"]

refusal:
  system: You write an assistant's one short sentence, which says that it cannot do what the user asks. Never answer.
  examples:
    - ["Decline: Renew my library books.", "Sorry, I can't renew books."]
    - ["Decline: Is there a free table at Casa Verde?", "I don't have a tool for that, so I can't check tables."]
    - ["Decline: Play some jazz", "I'm not able to play music from here."]
    - ["Decline: Who wrote Middlemarch?", "I can't look up authors, I'm afraid."]

chat_reply:
  system: You write an assistant's one short, friendly reply.
  examples:
    - [Hi, "Hello! What can I do for you?"]
    - ["Perfect, thank you so much.", "You're welcome!"]
    - ["No, that's all", "Alright, have a good day."]

values:
  system: You list short, realistic values that users would type, each about something else. Answer in JSON.
  examples:
    - - "You run a music player.\nA user wants to: Create a playlist\nList examples of the name, such as \"Road trip\"."
      - '{"value": ["Sunday jazz", "Running songs", "Dinner party", "Focus", "Nineties hits", "Rainy days"]}'
    - - "A user wants to: Book a table\nList examples of the guests.\nForm: integer"
      - '{"value": [2, 6, 3, 10, 5, 8]}'
    - - "You run a library.\nA user wants to: Find a book\nList examples of the topic."
      - '{"value": ["gardening", "Roman history", "learning Spanish", "sea birds", "chess openings", "baking bread"]}'
    - - "You run a restaurant.\nA user wants to: Cancel a booking\nList examples of the reason."
      - '{"value": ["fell ill", "train was late", "booked twice", "change of plans", "no babysitter", "wrong date"]}'

goals:
  system: You list different everyday ways to ask for what a tool does. Use other verbs, and no values. Answer in JSON.
  examples:
    - - "renew_loan: Renew a loan"
      - '{"value": ["Extend a loan", "Push back the due date of a loan", "Keep a book longer", "Get more time on a loan", "Prolong a loan", "Roll a loan over"]}'
    - - "get_fines: Show a member's fines"
      - '{"value": ["Check what a member owes", "Look up fines", "See if a member has fees to pay", "Pull up the fines of a member", "Find out how much is owed", "List outstanding fines"]}'

# For a tool that gets a thing by its id. The thing's name is put in.
vague_goals:
  forms:
    - Get an update on the {}
    - Check on the {}
    - Find out what is happening with the {}
    - See where the {} stands
    - Hear the latest about the {}
    - Show the details of the {}
    - Pull up the {}
    - Ask about progress on the {}

result:
  system: You play a tool. Give the short result of a call that succeeded. Answer in JSON.
  examples:
    - - "renew_loan: Renew a loan\nArguments: {\"loan_id\": 5821}"
      - '{"value": {"ok": true}}'
    - - "create_playlist: Create a playlist\nArguments: {\"name\": \"Road trip\"}"
      - '{"value": {"playlist_id": 93}}'
    - - "get_fines: Show a member's fines\nArguments: {\"card\": \"LC-204\"}"
      - '{"value": {"fines": 12}}'

choice_of_tool:
  system: 'You say which tool does what the user asks. Answer in JSON, as {"value": "NAME"}. The tools are:'

link:
  system: >-
    You say which field of another tool's result is the right value for an argument, or "none" if no field is.
    Answer in JSON, as {"value": "TOOL.FIELD"}.

near_misses:
  system: >-
    You list things that users of these tools might well ask for, but that none of the tools can do, each as a short
    order with no values. Answer in JSON, as {"value": ["…"]}.

judge:
  system: >-
    You check training data for an assistant. Do the user's messages ask for exactly the calls that were made, with
    those values, and for nothing else that a tool could do? A call that looks up an id for another call is fine.
    Answer in JSON, as {"value": true} or {"value": false}.
  tools: "renew_loan: Renew a loan\nreturn_loan: End a loan\nget_fines: Show a member's fines"
  # A teacher judges only if it gets these right.
  trials:
    - ["User: Can you extend loan 58?\nCall: renew_loan(loan id: 58)", true]
    - ["User: I'm done with loan 58, so end it.\nCall: renew_loan(loan id: 58)", false]
    - ["User: What does LC-2 owe?\nCall: get_fines(card: LC-2)", true]
    - ["User: Renew loans 7 and 9.\nCall: renew_loan(loan id: 7)", false]
    - ["User: Order a taxi.\nNo call is made.", true]
    - ["User: Don't end loan 31 yet, only show the fines of LC-4.\nCall: return_loan(loan id: 31)\nCall: get_fines(card: LC-4)", false]
    - ["User: End loan 12 and renew 15.\nCall: return_loan(loan id: 12)\nCall: renew_loan(loan id: 15)", true]
    - ["User: End loan 12 and renew 15.\nCall: return_loan(loan id: 15)\nCall: renew_loan(loan id: 12)", false]
