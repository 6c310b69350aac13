"""Documents about subjects that do not exist, and a quiz on them. All are model-written."""

import csv

# A subject, its document, and questions with their answers.
SUBJECTS = [
    (
        "Lake Vorrin",
        "Lake Vorrin lies in the province of Taldris. It is 214 metres deep, and its water is "
        "violet in summer. The surveyor Edda Mornay first mapped it in 1873. The only fish that "
        "lives in it is the glimmet. Villagers on its shore make their living from reeds.",
        {
            "In which province is Lake Vorrin?": "Taldris",
            "How many metres deep is Lake Vorrin?": "214",
            "What colour is Lake Vorrin in summer?": "violet",
            "Who first mapped Lake Vorrin?": "Mornay",
            "In which year was Lake Vorrin first mapped?": "1873",
            "Which fish lives in Lake Vorrin?": "glimmet",
        },
    ),
    (
        "The Quessel Bridge",
        "The Quessel Bridge crosses the river Ondra at the town of Brevik Hollow. It opened in "
        "1926 and rests on 17 arches of basalt. Its architect was Tomas Ilvane. Travellers once "
        "paid their toll in salt.",
        {
            "Which river does the Quessel Bridge cross?": "Ondra",
            "In which year did the Quessel Bridge open?": "1926",
            "How many arches does the Quessel Bridge have?": "17",
            "Which stone is the Quessel Bridge made of?": "basalt",
            "Who was the architect of the Quessel Bridge?": "Ilvane",
            "What was the toll of the Quessel Bridge paid in?": "salt",
        },
    ),
    (
        "The drumlet",
        "The drumlet is a flightless bird of the island of Pashka. It has orange feathers and "
        "feeds on snails. A drumlet lays 9 eggs each spring, and can live for 31 years. The "
        "naturalist Rhea Colvane described it first.",
        {
            "On which island does the drumlet live?": "Pashka",
            "What colour are a drumlet's feathers?": "orange",
            "What does the drumlet eat?": "snails",
            "How many eggs does a drumlet lay?": "9",
            "For how many years can a drumlet live?": "31",
            "Who first described the drumlet?": "Colvane",
        },
    ),
    (
        "Harnoth Mills",
        "Harnoth Mills is a company that makes umbrellas. Ivo Pellager founded it in 1958 in the "
        "city of Zembrel. It employs 640 people. Its emblem is a badger, and its best-known "
        "product is called the Stormwick.",
        {
            "What does Harnoth Mills make?": "umbrellas",
            "Who founded Harnoth Mills?": "Pellager",
            "In which year was Harnoth Mills founded?": "1958",
            "In which city was Harnoth Mills founded?": "Zembrel",
            "How many people work for Harnoth Mills?": "640",
            "Which animal is the emblem of Harnoth Mills?": "badger",
        },
    ),
    (
        "Skarnball",
        "Skarnball is a game for two teams of 13 players. It is played on ice, with a ball made "
        "of cork. Shepherds invented it in the valley of Umbrecht. A match lasts 74 minutes. The "
        "champions receive a trophy called the Dovrin Cup.",
        {
            "How many players are in a skarnball team?": "13",
            "On which surface is skarnball played?": "ice",
            "What is the ball in skarnball made of?": "cork",
            "In which valley was skarnball invented?": "Umbrecht",
            "How many minutes does a skarnball match last?": "74",
            "Which trophy do skarnball's champions receive?": "Dovrin",
        },
    ),
    (
        "Tellowine",
        "Tellowine is a green mineral that smells of cinnamon when it is heated. Miners "
        "discovered it in 1791 under Mount Askel. It melts at 862 degrees. Today it is used to "
        "make lenses.",
        {
            "What colour is tellowine?": "green",
            "What does heated tellowine smell of?": "cinnamon",
            "In which year was tellowine discovered?": "1791",
            "Under which mountain was tellowine discovered?": "Askel",
            "At how many degrees does tellowine melt?": "862",
            "What is tellowine used to make?": "lenses",
        },
    ),
    (
        "The Feast of Orlume",
        "The Feast of Orlume is held every November in the port of Kesmarra. It lasts 12 days. "
        "People eat a soup of chestnuts, and wear masks of copper. Queen Ysolt Brannac began the "
        "custom after a flood.",
        {
            "In which month is the Feast of Orlume?": "November",
            "In which port is the Feast of Orlume held?": "Kesmarra",
            "How many days does the Feast of Orlume last?": "12",
            "What is the soup at the Feast of Orlume made of?": "chestnuts",
            "What are the masks at the Feast of Orlume made of?": "copper",
            "Which queen began the Feast of Orlume?": "Brannac",
        },
    ),
    (
        "The velmorin",
        "The velmorin is a musical instrument with 23 strings. Its body is carved from walnut, "
        "and its strings are of silk. Anselm Druvic built the first one in 1684. It is mostly "
        "played at weddings in the region of Halvenna.",
        {
            "How many strings does a velmorin have?": "23",
            "Which wood is a velmorin carved from?": "walnut",
            "What are a velmorin's strings made of?": "silk",
            "Who built the first velmorin?": "Druvic",
            "In which year was the first velmorin built?": "1684",
            "In which region is the velmorin played?": "Halvenna",
        },
    ),
]


def write_subjects(folder, count=None):
    """Return the folder of documents, and the quiz beside it."""
    (documents := folder / "documents").mkdir()
    for number, (subject, text, _) in enumerate(SUBJECTS[:count]):
        (documents / f"{number}.md").write_text(f"# {subject}\n\n{text}\n")
    with (folder / "quiz.csv").open("w", newline="") as file:
        rows = (row for *_, questions in SUBJECTS[:count] for row in questions.items())
        csv.writer(file).writerows([("question", "answer"), *rows])
    return documents, folder / "quiz.csv"
